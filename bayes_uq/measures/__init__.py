"""Pure, jitted maths on arrays: no models, text or files."""
