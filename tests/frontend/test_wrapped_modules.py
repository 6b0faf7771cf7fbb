"""PyTorch, and the libraries on top of it, treat a fused module or transform as the plain one."""

import copy
import functools
import importlib.util
import io
import pickle

import numpy as np
import pytest
from vision import import_torchvision

import restride as rs

torch = pytest.importorskip("torch")
nn = torch.nn
X = torch.arange(8.0).reshape(2, 4)


class Model(nn.Module):
    def __init__(self, wrap=lambda module: module):
        super().__init__()
        torch.manual_seed(0)
        self.body = wrap(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()))

    def forward(self, x):
        return self.body(x) * 2


class Masked(nn.Module):
    @rs.fuse
    def forward(self, x, mask=None):
        return (x + 1).relu() * 2


def test_a_fused_child_has_the_same_parameters_keys_and_mode():
    model, plain = Model(rs.fuse).eval(), Model().eval()
    assert [*dict(model.named_parameters())] == [*dict(plain.named_parameters())]
    assert [*model.state_dict()] == [*plain.state_dict()]
    assert not any(module.training for module in model.modules())
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(model(X), plain(X))


def test_a_fused_module_shares_its_state_and_its_hooks():
    module, calls = nn.Linear(4, 2), []
    fused = rs.fuse(module)
    assert isinstance(fused, nn.Linear) and fused.weight is module.weight
    assert fused.to(torch.float64).eval() is fused
    assert module.weight.dtype == torch.float64 and not module.training
    module.register_forward_hook(lambda *_: calls.append("plain"))
    fused.register_forward_hook(lambda *_: calls.append("fused"))
    nn.Sequential(fused, nn.ReLU())(X.double()).sum().backward()
    assert calls == ["plain", "fused"] and module.weight.grad is not None


def test_a_fused_sequential_is_indexed_and_sliced():
    plain = nn.Sequential(nn.ReLU(), nn.Tanh())
    fused = rs.fuse(plain)
    assert [*fused] == [*plain] and fused[1] is plain[1] and len(fused[:1]) == 1


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, saved, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copied_model_is_fused_and_has_parameters_of_its_own(copied):
    model = Model(rs.fuse).eval()
    other = copied(model)
    assert hasattr(other.body, "explain") and other.body[0].weight is not model.body[0].weight
    torch.testing.assert_close(other(X), model(X))
    assert other.train().body.training and not model.body.training


TRACERS = {
    "export": lambda model: torch.export.export(model, (X,)).module(),
    "jit": lambda model: torch.jit.trace(model, (X,)),
    "fx": torch.fx.symbolic_trace,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("make", [Masked, functools.partial(Model, rs.fuse), lambda: rs.fuse(Model())])
@pytest.mark.parametrize("tracer", TRACERS)
def test_pytorch_traces_the_plain_code(tracer, make):
    model = make().eval()
    torch.testing.assert_close(TRACERS[tracer](model)(X - 3), model(X - 3))


@pytest.mark.large
@pytest.mark.parametrize("part", ["module", "method", "class"])
def test_generate_gives_the_same_tokens_for_a_padded_prompt(part, monkeypatch):
    if importlib.util.find_spec("torchvision"):
        import_torchvision()
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=1.0)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[0, 0, 0, 5, 9], [3, 1, 4, 1, 5]])
    options = {"attention_mask": (prompt > 0).long(), "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    if part == "module":
        model = rs.fuse(model)
    else:
        owner = model if part == "method" else type(model)
        monkeypatch.setattr(owner, "forward", rs.fuse(owner.forward))
    assert torch.equal(model.generate(prompt, **options), expected)


@pytest.mark.large
@pytest.mark.filterwarnings("ignore")
def test_a_monai_loader_finds_and_reseeds_a_fused_pipeline():
    monai = pytest.importorskip("monai")
    noise = rs.fuse(monai.transforms.Compose([monai.transforms.RandGaussianNoise(prob=1.0)]))
    data = monai.data.Dataset([np.zeros((1, 4, 4), np.float32)] * 4, noise)
    loader = monai.data.DataLoader(data, num_workers=2)
    assert len({sample.numpy().tobytes() for _ in range(3) for sample in loader}) == 12
