import pytest
import torch
from torch import nn

from rademacher_torch import LinearClass, ModelClass, RademacherCallback, RademacherComplexity
from rademacher_torch.functional import rademacher_complexity
from tests.callback import projects

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_the_fitter_and_the_metric():
    x, signs = torch.randn(200, 10, device="cuda"), torch.randint(2, (4, 200)) * 2 - 1
    cls = ModelClass(nn.Linear(10, 1, bias=False).cuda(), 1.0, outputs="scores")
    metric = RademacherComplexity(LinearClass(1.0)).cuda()
    assert rademacher_complexity(cls, x, signs=signs).value == pytest.approx(float(metric(x, signs=signs)), rel=0.01)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("shape", [projects.Plain, projects.Gru])
def test_training_is_untouched(shape, precision):
    def state(callbacks):
        trainer, module = projects.fit(callbacks, shape, accelerator="cuda", devices=1, precision=precision)
        return [projects.everything_training_touches(trainer, module), torch.cuda.get_rng_state()]

    projects.assert_identical(state([callback := RademacherCallback()]), state([]))
    assert callback.report is not None
