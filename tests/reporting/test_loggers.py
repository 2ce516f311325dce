"""Real clients, which write to files alone."""

import csv
import itertools
import json
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

from rademacher_torch import RademacherCallback
from tests.callback import projects

TAG = "bound/certified/holdout_error"
STEPS = [2, 5, 8, 11]

pytestmark = pytest.mark.filterwarnings("error:RademacherCallback")


@pytest.fixture(autouse=True)
def without_telemetry(monkeypatch, tmp_path):
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true", "DO_NOT_TRACK": "true"}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def fit(logger):
    callback = RademacherCallback()
    projects.fit([callback], logger=logger, val_check_interval=3, log_every_n_steps=1)
    return callback.report.scalars()


def test_csv():
    scalars = fit(logger := CSVLogger("logs"))
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    steps = [int(row["step"]) for row in rows]
    assert steps == sorted(steps)
    assert [int(row["step"]) for row in rows if row[TAG]] == STEPS
    assert {tag: float([row[tag] for row in rows if row[tag]][-1]) for tag in scalars} == pytest.approx(scalars)
    assert [pair for pair in itertools.permutations(rows[0], 2) if pair[1].startswith(f"{pair[0]}/")] == []


def test_mlflows_file_store(tmp_path):
    scalars = fit(logger := MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri()))
    assert [point.step for point in logger.experiment.get_metric_history(logger.run_id, TAG)] == STEPS
    latest = logger.experiment.get_run(logger.run_id).data.metrics
    assert {tag: latest[tag] for tag in scalars} == pytest.approx(scalars)


def test_weights_and_biases_offline(tmp_path):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    scalars = fit(WandbLogger(offline=True, save_dir=tmp_path))
    wandb.finish()
    wandb.teardown()
    [path] = tmp_path.glob("wandb/offline-*/*.wandb")
    rows = []
    for record in map(Record.FromString, leveldb_records(path.read_bytes())):
        if record.HasField("history"):
            rows.append(
                {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
            )
    steps = [row["trainer/global_step"] for row in rows]
    assert steps == sorted(steps)
    assert [row["trainer/global_step"] for row in rows if TAG in row] == STEPS
    assert [row[TAG] for row in rows if TAG in row][-1] == pytest.approx(scalars[TAG])


def leveldb_records(data, header=7, block=32768, ends=(1, 4)):
    """The file begins with a header, and so does each piece of a record: checksum, length and kind."""
    position = header
    record = b""
    while position + header <= len(data):
        if block - position % block < header:
            position += block - position % block
            continue
        length = int.from_bytes(data[position + 4 : position + 6], "little")
        record += data[position + header : position + header + length]
        if data[position + 6] in ends:
            yield record
            record = b""
        position += header + length


def test_a_logger_that_raises_on_our_tags_ends_no_fit():
    class Picky(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if TAG in metrics:
                raise OSError("no slashes")

    with pytest.warns(UserWarning, match="could not be logged.*no slashes"):
        trainer, _ = projects.fit([RademacherCallback({})], logger=Picky("logs"))
    assert trainer.global_step == 12
