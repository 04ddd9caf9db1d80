"""`build_attack`, and the cache of the attack functions."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import fastadv
from fastadv import InputError, attacks
from fastadv.models.factory import build_model
from fastadv.runtime import program_store
from tests.helpers import build_tiny_cnn, make_random_dataset

EPS = 0.05


@pytest.fixture
def batch():
    return make_random_dataset(12).to_batch()


@pytest.fixture
def traced_executions(monkeypatch):
    """The execution config of each program that is built."""
    executions = []
    build_program = program_store.build_program

    def record_execution(function, execution, *arguments, **options):
        executions.append(execution)
        return build_program(function, execution, *arguments, **options)

    monkeypatch.setattr(program_store, "build_program", record_execution)
    return executions


def run_reference_ifgsm(model, images, labels, loss=cross_entropy, steps=3):
    model = copy.deepcopy(model).eval()
    adversarial = images
    for _ in range(steps):
        adversarial = adversarial.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(model(adversarial), labels).sum(), adversarial)
        adversarial = (adversarial + EPS / steps * gradient.sign()).clamp(images - EPS, images + EPS).clamp(0, 1)
    return adversarial.detach()


def build_ifgsm(model, **options):
    return fastadv.build_attack(model, "ifgsm", eps=EPS, steps=3, **options)


def assert_images_match(actual, expected):
    assert ((actual - expected).abs() < 1e-5).float().mean() > 0.99


class ScaledInputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = build_tiny_cnn()
        self.scale = 1.0

    def forward(self, images):
        return self.network(self.scale * (images - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)))


def test_in_place_updates_are_read_without_retracing(traced_executions, device):
    batch = make_random_dataset(12).to_batch(device)
    model = build_tiny_cnn().to(device)
    attack = build_ifgsm(model)
    for seed in range(3):
        assert_images_match(attack(*batch), run_reference_ifgsm(model, *batch))
        model.load_state_dict(build_tiny_cnn(seed=seed + 1).state_dict())
        model[1].running_mean.normal_(0, 0.3)
    assert [execution.cuda_graph for execution in traced_executions] == [device.type == "cuda"]


def test_fft_convolution_reads_updated_weights():
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.Conv2d(32, 64, 5, padding=2), nn.Flatten(), nn.Linear(64 * 196, 4))
    batch = make_random_dataset(32, side=14).to_batch()
    attack = fastadv.build_attack(model, "ifgsm", eps=EPS, steps=2)
    attack(*batch)
    model[1].reset_parameters()
    assert_images_match(attack(*batch), run_reference_ifgsm(model, *batch, steps=2))


MODEL_EDITS = {
    "parameter": lambda model: setattr(model.network[0], "weight", nn.Parameter(torch.randn(6, 3, 3, 3))),
    "data": lambda model: setattr(model.network[0].weight, "data", torch.randn(6, 3, 3, 3)),
    "layer": lambda model: model.network.set_submodule("2", nn.Tanh()),
    "attribute": lambda model: setattr(model, "scale", -1.0),
    "hook": lambda model: model.network[0].register_forward_hook(lambda _module, _inputs, output: -output),
}


@pytest.mark.parametrize("edit_model", MODEL_EDITS.values(), ids=MODEL_EDITS)
def test_edited_model_is_not_attacked_through_stale_trace(batch, edit_model, traced_executions):
    model = ScaledInputModel()
    attack = partial(attacks.ifgsm, model, eps=EPS, steps=3)
    assert torch.equal(attack(*batch), attack(*batch))
    assert len(traced_executions) == 1
    edit_model(model)
    assert_images_match(attack(*batch), run_reference_ifgsm(model, *batch))


def test_moved_model_is_traced_again(batch, traced_executions):
    model = build_tiny_cnn()
    attack = build_ifgsm(model)
    attack(*batch)
    model.double().float()[0].reset_parameters()
    for _ in range(3):
        assert_images_match(attack(*batch), run_reference_ifgsm(model, *batch))
    assert len(traced_executions) == 2


def test_model_that_changes_on_every_call_is_traced_once(batch, traced_executions):
    model = ScaledInputModel()
    attack = build_ifgsm(model)
    for _ in range(4):
        model.scale *= -1.1
        assert_images_match(attack(*batch), run_reference_ifgsm(model, *batch))
    assert len(traced_executions) == 1


def test_short_batch_is_traced_once_it_recurs(batch, traced_executions):
    model = build_tiny_cnn()
    attack = build_ifgsm(model)
    trace_counts = []
    for size in (12, 1, 12, 1):
        images, labels = (tensor[:size] for tensor in batch)
        assert_images_match(attack(images, labels), run_reference_ifgsm(model, images, labels))
        trace_counts.append(len(traced_executions))
    assert trace_counts == [1, 1, 1, 2]


@pytest.mark.parametrize("name", ["pgd", "apgd_ce"])
def test_model_is_unmodified_in_any_grad_mode(name):
    model = nn.Sequential(*build_tiny_cnn(), nn.BatchNorm1d(4), nn.Dropout())
    model[1].eval()
    original = copy.deepcopy(model)
    attack = fastadv.build_attack(model, name, eps=EPS, steps=2)
    for context in (torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu"), torch.enable_grad):
        with context():
            images, labels = make_random_dataset(4).to_batch()
            adversarial = attack(images, labels)
        assert adversarial.dtype == torch.float32 and not (adversarial.requires_grad or adversarial.is_inference())
        assert (adversarial - images).abs().max().item() == pytest.approx(EPS, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert [layer.training for layer in model.modules()] == [layer.training for layer in original.modules()]
    assert all(weight.grad is None for weight in model.parameters())


def test_noise_is_fresh_reproducible_and_resumable(batch):
    model = build_tiny_cnn()
    build = partial(fastadv.build_attack, model, "pgd", eps=EPS, steps=2, step_size=1e-3)
    attack = build(seed=3)
    first = attack(*batch)
    state = attack.state_dict()
    second = attack(*batch)
    assert (first - second).abs().mean() > EPS / 2
    assert_images_match(build(seed=3, trace=False)(*batch), first)
    attack.load_state_dict(state)
    assert torch.equal(attack(*batch), second)

    unseeded = build(trace=False)
    torch.manual_seed(1)
    first, second = unseeded(*batch), unseeded(*batch)
    torch.manual_seed(1)
    assert torch.equal(unseeded(*batch), first) and not torch.equal(first, second)


@pytest.mark.parametrize("options", [{"keep": "latest"}, {"restarts": 2}])
def test_first_call_equals_attack_function(batch, options):
    model = build_tiny_cnn()
    settings = {"eps": EPS, "steps": 4, "seed": 5}
    expected = attacks.pgd(model, *batch, **settings, restarts=options.get("restarts", 1))
    assert_images_match(fastadv.build_attack(model, "pgd", **settings, **options)(*batch), expected)


def test_soft_labels_and_normalization_match_reference(batch):
    model = build_tiny_cnn()
    mean = torch.tensor([0.5, 0.4, 0.3])
    labels = 0.6 * one_hot(batch.labels, 4) + 0.4 * one_hot(batch.labels.roll(1), 4)
    normalization = nn.BatchNorm2d(3, affine=False, eps=1e-12)
    normalization.running_mean = mean
    normalization.running_var.fill_(0.2**2)
    expected = run_reference_ifgsm(nn.Sequential(normalization, model), batch.images, labels)
    assert_images_match(build_ifgsm(model, mean=mean, std=0.2)(batch.images, labels), expected)


def test_callable_loss_reads_rebound_closure_tensor(batch):
    model = build_tiny_cnn()

    def compute_weighted_sum(logits, _labels):
        return (logits * class_weights).mean()

    attack = build_ifgsm(model, loss=compute_weighted_sum)
    for _ in range(3):
        class_weights = torch.randn(12, 4)
        assert_images_match(attack(*batch), run_reference_ifgsm(model, *batch, compute_weighted_sum))


def test_untraceable_loss_runs_eagerly_with_warning(batch, capsys):
    def compute_loss(logits, labels):
        return cross_entropy(logits, labels) / logits.abs().max().item()

    model = build_tiny_cnn()
    assert_images_match(build_ifgsm(model, loss=compute_loss)(*batch), run_reference_ifgsm(model, *batch))
    assert "reads a tensor's value on the host" in capsys.readouterr().err


def test_weights_that_saturate_softmax_after_tracing_are_attacked():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False))
    images = torch.full((3, 1, 2, 2), 0.5)
    labels = torch.zeros(3, dtype=torch.long)
    attack = fastadv.build_attack(model, "fgsm", eps=EPS)
    attack(images, labels)
    model[1].weight.data.copy_(torch.tensor([[1e4], [-1e4]]))
    torch.testing.assert_close(attack(images, labels), images - EPS)


def test_gradient_that_is_blocked_after_tracing_is_refused(batch):
    class GatedBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, images):
            return images.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * gate

    gate = torch.ones(())
    network = build_tiny_cnn()
    attack = build_ifgsm(lambda images: network(GatedBackward.apply(images)))
    attack(*batch)
    gate.zero_()
    with pytest.raises(InputError, match="finite differences"):
        attack(*batch)


def test_later_batches_are_validated(batch):
    attack = build_ifgsm(build_tiny_cnn(), trace=False)
    attack(*batch)
    with pytest.raises(InputError, match="Undo the normalisation"):
        attack(batch.images - 0.5, batch.labels)
    with pytest.raises(InputError, match="index 9"):
        attack(batch.images, torch.full((12,), 9))
    with pytest.raises(InputError, match="sum to 1"):
        attack(batch.images, torch.ones(12, 4))
    with pytest.raises(InputError, match="5 probabilities"):
        attack(batch.images, torch.full((12, 5), 0.2))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pdg", {"eps": EPS}, "Unknown attack"),
        ("pgd", {}, "requires eps"),
        ("pgd", {"eps": 8}, "8/255"),
        ("pgd", {"eps": EPS, "alpha": 1}, "no option 'alpha'"),
        ("pgd", {"eps": EPS, "keep": "first"}, "Unknown keep"),
        ("pgd", {"eps": EPS, "seed": -1}, "seed is -1"),
        ("fgsm", {"eps": EPS, "restarts": 2}, "no option 'restarts'"),
        ("square", {"eps": EPS, "loss": cross_entropy}, "callable loss requires"),
        ("cw", {"eps": EPS}, "takes no eps"),
    ],
)
def test_invalid_options_raise_when_built(name, options, message):
    with pytest.raises(InputError, match=message):
        fastadv.build_attack(build_tiny_cnn(), name, **options)


def test_pickled_attack_follows_its_own_copy_of_model(batch):
    model = build_tiny_cnn()
    attack = build_ifgsm(model)
    attack(*batch)
    model_copy, attack_copy = pickle.loads(pickle.dumps((model, attack)))
    model_copy[0].reset_parameters()
    assert_images_match(attack_copy(*batch), run_reference_ifgsm(model_copy, *batch))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_function_returns_same_bits_before_and_after_tracing(batch, norm, traced_executions):
    model = build_tiny_cnn()
    model[1].running_var.uniform_(0.5, 2)
    untraced, traced = (attacks.pgd(model, *batch, eps=EPS, norm=norm, steps=3, seed=0) for _ in range(2))
    assert torch.equal(untraced, traced) and len(traced_executions) == 1


def test_reused_buffers_change_no_result(traced_executions):
    model = build_model("lenet-plus", (1, 28, 28), 4)
    batch = make_random_dataset(32, side=28, channels=1).to_batch()
    untraced, *traced = (attacks.ifgsm(model, *batch, eps=EPS, steps=2) for _ in range(3))
    attacks.ifgsm(model, 1 - batch.images, batch.labels, eps=EPS, steps=2)
    assert all(torch.equal(result, untraced) for result in traced) and len(traced_executions) == 1
    assert_images_match(untraced, run_reference_ifgsm(model, *batch, steps=2))


def test_function_cache_does_not_keep_model_alive(batch):
    model = build_tiny_cnn()
    for _ in range(2):
        attacks.fgsm(model, *batch, eps=EPS)
    references = [weakref.ref(model), weakref.ref(model[0].weight)]
    del model
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
