"""TensorFlow's functions and models, which its own XLA bridge turns into HLO.

`models` loads each kind as concrete functions, `bridge` lowers one for given shapes, `any_size` for all
shapes at once, and `variables` makes weights and state of what it captures. Only `sources` can be imported
without TensorFlow.
"""
