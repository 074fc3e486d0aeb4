"""Sets, layouts, selection, factored weights and errors: what every feature builds on."""
