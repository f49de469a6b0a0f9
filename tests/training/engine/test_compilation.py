"""The compiled step, with the `aot_eager` backend and fake tensors in place of a GPU."""

import copy
import json
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from avgaze.config.experiment import TrainingSettings
from avgaze.config.model import AudioVisualSettings, FastSettings, TwoStreamSettings
from avgaze.training.engine import compilation
from avgaze.training.engine.compilation import LossModule, compile_loss, select_compile_options
from avgaze.training.engine.device import DeviceContext
from avgaze.training.engine.trainer import Trainer
from avgaze.training.model_factory import build_model
from avgaze.training.models.fast.features import LAGS_S, WINDOWS_S
from tests.support.models import TINY_FAST_SETTINGS
from tests.support.workspaces import replace_text, train_experiment

NETWORKS = {
    "audio-visual": AudioVisualSettings(
        frame_size=32, width=1 / 16, audio_width=1 / 16, blocks=(1, 1, 1), feature_dropout=0.2
    ),
    "two-stream": TwoStreamSettings(frame_width=32, frame_height=32, width=1 / 32),
    "fast": FastSettings(readouts=2, **TINY_FAST_SETTINGS),
}
CPU = DeviceContext(torch.device("cpu"), torch.float32)
CUDA = DeviceContext(torch.device("cuda", 0), torch.bfloat16)
each_network = pytest.mark.parametrize("settings", NETWORKS.values(), ids=NETWORKS)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def make_batch(network, has_sound):
    inputs, clip_count = network.inputs, len(has_sound)
    (width, height), (map_width, map_height) = inputs.size, inputs.map_size or inputs.size
    batch = {
        "frame": torch.arange(clip_count),
        "frames": (256 * torch.rand(clip_count, inputs.n_frames, height, width, 3)).byte(),
        "flow": torch.rand(clip_count, height, width, 2),
        "sound": torch.randn(clip_count, 35_280) / 10,
        "has_sound": torch.tensor(has_sound),
        "density": torch.rand(clip_count, map_height, map_width) * 2 / (map_width * map_height),
    }
    if isinstance(network.settings, FastSettings):
        key_shape = len(LAGS_S), map_height // 2, map_width // 2, network.encoder.channels
        batch["keys"] = torch.randn(clip_count, *key_shape).half()
        batch["change"] = torch.rand(clip_count, len(WINDOWS_S), map_height, map_width)
        batch["time_s"] = torch.rand(clip_count)
    return batch


def run_step(module, network, batch):
    """Return the loss, the gradients and the buffers after a step with a fixed seed."""
    torch.manual_seed(1)
    network.zero_grad()
    loss = module(batch)
    loss.backward()
    gradients = {n: p.grad.clone() for n, p in network.named_parameters() if p.requires_grad}
    return loss.detach().clone(), gradients, dict(network.named_buffers())


def use_backend(monkeypatch, backend):
    monkeypatch.setattr(compilation, "select_compile_options", lambda *_: {"backend": backend})


@pytest.mark.slow
@each_network
def test_step_compiles_to_one_graph_with_uncompiled_results(settings, monkeypatch):
    use_backend(monkeypatch, "aot_eager")
    torch.manual_seed(0)
    network = build_model(settings)
    reference, module = copy.deepcopy(network), LossModule(network, CPU)
    compiled = compile_loss(module, make_batch(network, [True] * 3), "train")
    assert compiled is not module
    for has_sound in ([True, False, True], [False, True, False]):
        batch = make_batch(network, has_sound)
        with torch.compiler.set_stance("fail_on_recompile"):
            actual = run_step(compiled, network, batch)
        expected = run_step(LossModule(reference, CPU), reference, batch)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


class RejectHostTensors(TorchDispatchMode):
    """Fails on a copy between the host and the device. Fake tensors reject reads of values."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        tensors = [value for value in (*arguments, result) if isinstance(value, torch.Tensor)]
        assert not any(tensor.is_cpu and tensor.ndim for tensor in tensors), function
        return result


def compute_loss_without_data(settings, device_context, mode):
    """Return the loss and the parameters, as tensors that `mode` creates on the device."""
    module = LossModule(network := build_model(settings), device_context)
    state = dict((*module.named_parameters(), *module.named_buffers()))
    batch = make_batch(network, [True, False, True])
    with mode:
        for tensors in (state, batch):
            for name, tensor in tensors.items():
                tensors[name] = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device_context.device
                ).requires_grad_(tensor.requires_grad)
        with RejectHostTensors():
            loss = torch.func.functional_call(module, state, (batch,))
    return loss, [tensor for tensor in state.values() if tensor.requires_grad]


@each_network
def test_loss_runs_on_fake_cuda_tensors_without_host_access(settings, monkeypatch):
    mode = FakeTensorMode()

    def enable_autocast(_context):  # Its constructor would otherwise query the device.
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
            return torch.autocast("cuda", torch.bfloat16)

    monkeypatch.setattr(DeviceContext, "enable_autocast", enable_autocast)
    loss, _ = compute_loss_without_data(settings, CUDA, mode)
    assert (loss.device, loss.dtype, loss.shape) == (CUDA.device, torch.float32, ())


@each_network
def test_backward_runs_on_meta_tensors_without_host_access(settings, monkeypatch):
    """Autograd needs a real device even for fake CUDA tensors, and autocast rejects `meta`."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    device_context = DeviceContext(torch.device("meta"), torch.float32)
    loss, parameters = compute_loss_without_data(settings, device_context, nullcontext())
    with RejectHostTensors():
        loss.backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in parameters)


def test_select_compile_options_depends_on_device_batch_size_and_network(monkeypatch):
    network = build_model(NETWORKS["two-stream"])
    module = LossModule(network, CUDA)
    options = [select_compile_options(module, size)["options"] for size in (2, 128)]
    assert [entry["triton.cudagraphs"] for entry in options] == [True, False]
    assert select_compile_options(LossModule(network, CPU), 2) is None
    with monkeypatch.context() as patch:
        patch.setenv("TORCH_COMPILE_DISABLE", "1")
        assert select_compile_options(module, 2) is None
    network.is_compilable = False
    assert select_compile_options(module, 2) is None


@pytest.mark.slow
def test_train_continues_uncompiled_if_backward_compilation_fails(ingested, monkeypatch, capsys):
    def compile_with_failing_backward(module, **_options):
        def raise_error(_gradient):
            raise RuntimeError("no C compiler\nDetails")

        def add_failing_hook(_module, _arguments, loss):
            loss.register_hook(raise_error)

        wrapper = torch.nn.Sequential(module)
        wrapper.register_forward_hook(add_failing_hook)
        return wrapper

    weights_path = train_experiment(ingested, "heard") / "model.safetensors"
    expected_weights = weights_path.read_bytes()
    use_backend(monkeypatch, "inductor")
    monkeypatch.setattr(torch, "compile", compile_with_failing_backward)
    train_experiment(ingested, "heard")
    assert weights_path.read_bytes() == expected_weights
    assert "continues uncompiled (RuntimeError: no C compiler)" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("cpu", "moved"),
        pytest.param("cuda", "moved", marks=[pytest.mark.gpu, needs_cuda]),
        pytest.param("cuda", "heard", marks=[pytest.mark.gpu, needs_cuda]),
    ],
)
def test_compiled_training_resumes_exactly(ingested, monkeypatch, device, name):
    torch.compiler.reset()
    if device == "cpu":
        use_backend(monkeypatch, "eager")
    replace_text(ingested.params_path, "device: cpu", f"device: {device}")
    replace_text(ingested.params_path, "frame_size: 32", "frame_size: 32, feature_dropout: 0.2")
    run_directory = train_experiment(ingested, name)
    assert json.loads((run_directory / "manifest.json").read_text())["compute"]["compiled"]
    expected_weights = (run_directory / "model.safetensors").read_bytes()

    def save_and_interrupt(trainer, _batches):
        trainer._save_checkpoint()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_validate_epoch", save_and_interrupt)
        train_experiment(ingested, name)
    assert (train_experiment(ingested, name) / "model.safetensors").read_bytes() == expected_weights


@pytest.mark.slow
def test_run_that_began_uncompiled_resumes_uncompiled(ingested, monkeypatch):
    def save_and_interrupt(trainer, _batches):
        trainer._save_checkpoint()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_validate_epoch", save_and_interrupt)
        train_experiment(ingested, "moved")
    use_backend(monkeypatch, "eager")
    manifest = json.loads((train_experiment(ingested, "moved") / "manifest.json").read_text())
    assert "compiled" not in manifest["compute"]


@pytest.mark.gpu
@needs_cuda
@each_network
def test_step_compiles_on_cuda_and_never_synchronizes(settings):
    torch.compiler.reset()
    device_context = DeviceContext.from_settings(TrainingSettings(device="cuda"))
    network = build_model(settings).to(device_context.device).eval()  # Inductor's dropout differs.
    batch = device_context.move_batch(make_batch(network, [True, False, True]))
    module = LossModule(network, device_context)
    expected_loss, _, _ = run_step(module, network, batch)
    with compilation.use_deterministic_kernels(device_context.device):
        compiled = compile_loss(module, batch, "train")
        assert compiled is not module
        with warnings.catch_warnings(action="ignore"):  # The debug mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
            try:
                first, second = (run_step(compiled, network, batch) for _ in range(2))
            finally:
                torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[0], expected_loss, rtol=0.05, atol=0)
