name: lightning
devices: {count: 2}
code: .
script:
  path: train.py
  args: {data: ../digits/digits.npz, epochs: 10}
