"""Run in lofar-stingray's venv: pass matrices through its packet aggregator and its HDF5 writer.

The argument is a JSON list of files to write; each has `path`, `field`, `metadata` and `matrices`.
"""

import json
import sys
from datetime import datetime
from pathlib import Path

import numpy as np


def message(entry, first_input):
    from lofar_stingray.aggregator import XstAggregator

    matrix = np.load(entry["file"])
    packets = [
        {
            "source_info": {"payload_error": False},
            "nof_signal_inputs": 12,
            "nof_statistics_per_packet": 288,
            "data_id": {
                "subband_index": entry["subband"],
                "first_baseline": (first_input + i, first_input + j),
            },
            "payload": matrix[i : i + 12, j : j + 12].ravel().view(float),
        }
        for i in range(0, len(matrix), 12)
        for j in range(i, len(matrix), 12)
    ]
    aggregator = XstAggregator(len(matrix), first_input)
    (made,) = aggregator.matrix_to_messages(aggregator.packets_to_matrix(packets))
    return vars(made) | {"timestamp": entry["timestamp"], "integration_interval": 2.0, "observation_id": 0}


def write(job):
    from lofar_lotus.file_access import create_hdf5
    from lofar_stingray.annotator import XstAnnotator
    from lofar_stingray.statistics_data import XstStatisticsDataFile

    start = job["matrices"][0]["timestamp"]
    matrices = [message(entry, job["first_input"]) for entry in job["matrices"]]
    metadata = [{"ts": start} | job["metadata"]]
    with create_hdf5(job["path"], XstStatisticsDataFile) as file:
        XstAnnotator("cs002", job["field"], datetime.fromisoformat(start), metadata, matrices).write(file)


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        write(job)
