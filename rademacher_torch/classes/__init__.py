"""Classes of functions whose complexity can be measured."""
