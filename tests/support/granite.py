"""The Granite checkpoint that the tests load."""

MODEL = "ibm-granite/granite-3.3-2b-instruct"
