"""The typed client, streaming."""

import os

from suffice_client import Suffice

with Suffice(os.environ.get("SUFFICE_URL", "http://127.0.0.1:8000/v1")) as client:
    for delta in client.stream("What is 17 * 23?", stop_policy="confidence"):
        print(delta.content, end="")
        if delta.early_stop:
            print(f"\nstopped: {delta.early_stop.stopped}, overhead: {delta.early_stop.overhead}")
