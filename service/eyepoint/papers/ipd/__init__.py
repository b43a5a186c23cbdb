"""The inner product detector (IPD): the paper's steps and its experiment."""
