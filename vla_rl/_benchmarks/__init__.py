"""Speed, parity, and the experiments behind the docs' figures."""
