"""The methods as first described: Fisher and Hessian blocks, SGD as the base, and Oja at its other stages."""
