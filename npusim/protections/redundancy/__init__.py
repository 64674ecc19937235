"""What TMR, DMR and ABFT share: layers that are checked, and run again on other PEs."""
