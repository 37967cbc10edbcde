"""Three parts that can be read apart: the oracle, the sampler and the verifier."""
