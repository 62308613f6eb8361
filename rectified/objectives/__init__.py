"""What is learnt from pairs, with one method to a file."""
