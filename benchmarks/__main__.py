"""All timings, each in a process of its own. Run them on an idle machine."""

import subprocess
import sys

TIMINGS = "fit imager image calibrate subtract flagger map search realtime foobi others readers scaling"

for name in TIMINGS.split():
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
