"""What the estimator's methods do: check the options, place the data, and fit all of it, a sample or a mini-batch."""
