"""Encoders turn rows of a source into arrays. They are fitted on train and saved with the model."""
