"""Where a part's required members are checked, and its optional ones filled in. Nothing else probes a part."""
