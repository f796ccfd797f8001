"""SpecPrec's entry points. Only this package uses Trainer's and accelerate's internals."""
