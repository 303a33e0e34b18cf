"""Scoring, predicting, generating and exporting."""
