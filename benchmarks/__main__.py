"""All benchmarks, each in a process of its own. Run them on an idle machine."""

import subprocess
import sys

for name in ("fit", "imager", "image", "calibrate", "subtract", "foobi", "others", "scaling"):
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
