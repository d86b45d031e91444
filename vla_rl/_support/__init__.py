"""What every part needs: errors, files, the console, statistics, and this process's rank."""
