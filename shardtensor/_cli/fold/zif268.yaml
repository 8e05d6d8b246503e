# Protein Data Bank entry 1AAY: the three zinc fingers of Zif268, bound to their DNA site.
version: 1
sequences:
  - protein:
      id: A
      description: Zif268 zinc finger peptide
      sequence: MERPYACPVESCDRRFSRSDELTRHIRIHTGQKPFQCRICMRNFSRSDHLTTHIRTHTGEKPFACDICGRKFARSDERKRHTKIHLRQKD
      msa: empty
  - dna:
      id: B
      sequence: AGCGTGGGCGT
  - dna:
      id: C
      sequence: TACGCCCACGC
  - ligand:
      id: [D, E, F]
      ccd: ZN
