"""What the tests share: the harness, tiny models, data and stand-ins. No test imports another test."""
