"""The one place where lists are measured: audiences, loss, accuracy and the null."""
