# The settings of every run.
base:
  seed: 0
  epochs: 20
  batch_size: 64

# One run is trained for each combination of these values.
grid:
  lr: [0.001, 0.01, 0.1]
  width: [16, 128]
  dropout: [0.0, 0.5]

# Plugins by their names, with their options. The program adds csv and run-info.
plugins:
  warmup-cosine: {warmup: 0.1}
  clip: {max_norm: 1.0}
