"""Behaviour traces and their diff, in the file formats of Vauban. Only collecting a trace needs torch."""
