"""Fine-tunes a pretrained Hugging Face encoder, with no adapter. It needs the ``text`` extra and downloads 90 MB.

The task is to tell which package of Python's standard library a docstring's first line comes from. The validation set
numbers two of its classes the other way round, which the callback reports as a shift. The test set is certified.
"""

import ast
import random
import sysconfig
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from rademacher_torch import RademacherCallback

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "logging")


def docstrings() -> list[tuple[str, int]]:
    labelled = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and (text := ast.get_docstring(node)):
                    labelled[text.splitlines()[0].lower()] = label
    return random.Random(0).sample(list(labelled.items()), len(labelled))


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(PACKAGES)).train()
        self.model.base_model.embeddings.requires_grad_(False)
        self.model.base_model.encoder.layer[:-1].requires_grad_(False)

    def forward(self, **batch: Tensor) -> Any:
        return self.model(**batch)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self(**batch).loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.log("val_loss", self(**batch).loss, batch_size=len(batch["labels"]))

    def test_step(self, batch: dict[str, Tensor]) -> None:
        self.log("test_loss", self(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main() -> None:
    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)

    def loader(rows: list[tuple[str, int]], shuffle: bool = False) -> DataLoader:
        encoded = [{**tokenizer(text, truncation=True, max_length=16), "labels": label} for text, label in rows]
        return DataLoader(encoded, batch_size=32, shuffle=shuffle, collate_fn=DataCollatorWithPadding(tokenizer))

    rows = docstrings()
    test, val, train = rows[:150], rows[150:350], rows[350:]
    val = [(text, (1, 0, 2)[label]) for text, label in val]  # the bug

    model = Classifier()
    trainer = L.Trainer(max_epochs=3, log_every_n_steps=5, enable_checkpointing=False, callbacks=[RademacherCallback()])
    trainer.fit(model, loader(train, shuffle=True), loader(val))
    trainer.test(model, loader(test))


if __name__ == "__main__":
    main()
