"""The algorithms, and the learner that runs them."""
