"""Evidence about an answer, and the table of named scores over it."""
