"""`trainshed run --local`: one attempt in the terminal's process, with no service and no Ray."""
