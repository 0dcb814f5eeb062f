"""`ddpdoctor fix`: patches for findings, and their proof."""
