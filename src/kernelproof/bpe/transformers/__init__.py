"""transformers' call: padding, truncation, offsets and the settings behind them."""
