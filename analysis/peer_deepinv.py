"""deepinv's blind Richardson-Lucy on Levin's photographs, in an environment of its own:

uv run --no-project --with deepinv python -m analysis.peer_deepinv --data DIRECTORY
"""

import numpy as np
import scipy.io
import torch
from deepinv.optim import BlindRL

from analysis.harness import print_figures, run_benchmark, time_call
from analysis.scores import shifted_psnr


def measure_levin(options):
    """Print the PSNR and time at each step count. deepinv's default is 100."""
    for step_count in (10, 30, 100):
        solver = BlindRL(kernel_size=31, use_fft=True, max_iter=step_count)
        records = []
        for path in sorted((options.data / "levin").glob("*.mat")):
            case = scipy.io.loadmat(path)
            (restored, _), seconds = time_call(solver, torch.tensor(case["y"][None, None]).float())
            records.append([shifted_psnr(case["x"], restored[0, 0].numpy()), seconds])
        psnr, seconds = np.transpose(records)
        print_figures(
            f"deepinv, {step_count} steps", mean_psnr=psnr.mean(), seconds=np.median(seconds)
        )


if __name__ == "__main__":
    run_benchmark(__doc__, (measure_levin,), need_data=(measure_levin,))
