import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(params=["fp32 products", "bf16 products", "Triton"])
def device(request, monkeypatch):
    """The device of each backend and matmul dtype. Without a GPU, Triton's kernels run in its interpreter."""
    from benchmarks.interpreter import patch_interpreter
    from hf_specprec.kernels import backend
    from hf_specprec.ops import dtypes
    from hf_specprec.optim.optimizer import SpecPrec

    if request.param == "Triton" and torch.cuda.is_available():
        assert backend.get_backend(torch.device("cuda", 0)).name == "Triton"
        yield "cuda"
        return
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": request.param != "fp32 products"})
    dtypes.get_matmul_dtype.cache_clear()
    request.addfinalizer(dtypes.get_matmul_dtype.cache_clear)
    if request.param != "Triton":
        yield "cpu"
        return
    pytest.importorskip("triton", reason="Triton has builds for Linux only")
    monkeypatch.setattr(SpecPrec, "get_backend", staticmethod(lambda device: backend.load_triton_backend()))
    with patch_interpreter():
        yield "cpu"


@pytest.fixture
def open_loop():
    from helpers import disable_step_control

    with disable_step_control():
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def reset_accelerate_state():
    """Accelerate keeps precision and devices in a global, and Trainer's arguments set environment variables."""
    from accelerate.state import AcceleratorState, GradientState

    environment = os.environ.copy()
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.clear()
    os.environ.update(environment)


try:
    from hypothesis import settings
except ImportError:  # The CUDA checks run without it.
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
    settings.load_profile("seeded")
