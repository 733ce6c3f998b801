"""Every benchmark, each in a process of its own. Arguments go to all of them."""

import subprocess
import sys

if __name__ == "__main__":
    for name in (
        "separation",
        "count",
        "deconvolution",
        "scenes",
        "photographs",
        "fusion",
        "rooms",
        "brackets",
        "real",
        "unmixing",
        "uncertainty",
        "evidence",
        "programs",
        "speed",
        "chunked",
    ):
        print(f"\n# {name}", flush=True)
        subprocess.run(
            [sys.executable, "-m", f"analysis.benchmark_{name}", *sys.argv[1:]], check=True
        )
