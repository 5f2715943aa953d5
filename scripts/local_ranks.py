"""How the scripts start a fit's processes on this machine. It imports nothing large."""

import sys
from pathlib import Path


def torchrun(ranks: int, folder: Path) -> tuple[list[str], dict[str, str]]:
    """Python's arguments before the module, and the environment, for so many ranks. One rank needs neither.

    PyTorch's default stores listen on every interface, so the ranks meet through files in `folder`.
    """
    if ranks == 1:
        return [], {}
    arguments = ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    arguments += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'rendezvous'}"]
    return arguments, {
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo"),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "LATENTSURVEY_INIT_METHOD": (folder / "store").as_uri(),
    }


def limited_to(threads: int) -> dict[str, str]:
    """The environment for so many threads in each rank. Arrow sizes its pool by OMP_NUM_THREADS too."""
    return dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
