"""Works out a model's format from what its chat template makes of known turns."""
