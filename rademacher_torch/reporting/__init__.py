"""The report, and the text, figures and TensorBoard page that are made from it."""
