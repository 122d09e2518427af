name: hf-trainer
code: .
script:
  path: train.py
  args: {data: ../text-classifier/tickets.csv, epochs: 8}
