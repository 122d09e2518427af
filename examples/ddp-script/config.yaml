name: ddp-script
devices: {count: 2}
code: .
script:
  path: train.py
  args: {lr: 3e-3, iterations: 1000}
