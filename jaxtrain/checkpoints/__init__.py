"""Save, restore, retention and the mirror."""
