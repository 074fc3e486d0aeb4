"""The contract of `Target`, checked for a catalogue of small models against separate copies."""
