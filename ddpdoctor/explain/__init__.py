"""`ddpdoctor explain`: a check's page, or the cause behind a crash log."""
