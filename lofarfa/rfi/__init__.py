"""`subtract` and `locate`: finding, classifying, removing and placing RFI."""
