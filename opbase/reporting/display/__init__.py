"""What every report is made of: tables, charts, colours and the terminal."""
