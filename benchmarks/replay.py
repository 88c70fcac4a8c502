"""Times replay and report on a shipped recording, and on its traces repeated to 1,000.

Run from the repository root: python -m benchmarks.replay
"""

import json
import subprocess
import sys
import time
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

RECORDING_PATH = Path("recordings/smollm3-3b-tuning.jsonl")
TRACE_COUNT = 1000
SWEEP = json.dumps({"name": "confidence", "threshold": [0.9, 0.98, 0.99], "repeats": [1, 2, 3]})


def write_repeated_recording(path):
    header, token_texts, *entries = map(json.loads, RECORDING_PATH.read_text().splitlines())
    keys = dict.fromkeys(entry["problem"] for entry in entries)
    copies = ((copy_index, key) for copy_index in count() for key in keys)
    with path.open("w") as file:
        print(json.dumps(header), json.dumps(token_texts), sep="\n", file=file)
        for copy_index, key in islice(copies, TRACE_COUNT):
            for entry in entries:
                if entry["problem"] == key:
                    print(json.dumps(entry | {"problem": f"{key}-{copy_index}"}), file=file)


def time_command(*arguments):
    start_time = time.monotonic()
    subprocess.run([sys.executable, "-m", "suffice", *arguments], check=True, capture_output=True)
    return time.monotonic() - start_time


def main():
    with TemporaryDirectory() as directory:
        repeated_path = Path(directory, "repeated.jsonl")
        write_repeated_recording(repeated_path)
        for size_label, path in (("shipped", RECORDING_PATH), (TRACE_COUNT, repeated_path)):
            for name, arguments in {
                "replay, one policy": ["replay", path, "--policy", "auto"],
                "replay, a sweep of 9": ["replay", path, "--policy", SWEEP],
                "report": ["report", path, "-o", Path(directory, "report.html")],
            }.items():
                print(f"{size_label} traces, {name}: {time_command(*arguments):.1f} s")


if __name__ == "__main__":
    main()
