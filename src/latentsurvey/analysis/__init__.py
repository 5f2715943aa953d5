"""What users ask of a fit."""
