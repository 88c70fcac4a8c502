"""The Termination Circuit: late MLPs that promote the end delimiter after an answer is stated."""
