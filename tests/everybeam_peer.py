"""Run by the peers' Python: `everybeam_peer.py BAND IN.npy OUT.npy` evaluates Hamaker's model.

IN holds (3, ...) frequencies, θ and φ. OUT gets (..., 2, 2): rows X and Y, columns θ̂ and φ̂.
"""

import os
import sys

import numpy as np

if __name__ == "__main__":
    os.environ["VIRTUAL_ENV"] = sys.prefix  # where EveryBeam looks for its coefficients
    import everybeam

    band, question, answer = sys.argv[1:]
    model = everybeam.ElementResponse.create(everybeam.ElementResponseModel.hamaker, f"CS002{band}")
    arguments = np.load(question)
    np.save(answer, model.response(*arguments.reshape(3, -1)).reshape(*arguments.shape[1:], 2, 2))
