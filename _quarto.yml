# `make docs` renders a copy of nbs/ with this file in it, so paths are relative to nbs/.
project:
  type: website
  render: ["**/*.ipynb"]
  resources: [figures/conceptts, figures/crossscalenet]

execute:
  enabled: false

format:
  html:
    theme: [default]
    css: styles.css
    toc: true
    toc-depth: 2
    html-math-method: mathml # needs no script from another host
    highlight-style: github
    code-copy: hover
    code-overflow: wrap
    grid:
      sidebar-width: 290px
      body-width: 940px
      margin-width: 200px

website:
  title: conceptscale
  page-navigation: true
  search:
    location: navbar
    type: overlay
  navbar:
    background: "#0b4f79"
    left:
      - { text: Tutorials, href: tutorials/00_demo.ipynb }
      - { text: Results, href: reference/results.ipynb }
      - { text: The papers, href: papers/index.ipynb }
      - { text: API, href: reference/api.ipynb }
      - { text: Source, href: reference/components.ipynb }
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - { text: Start here, href: index.ipynb }
      - section: Tutorials
        contents:
          - tutorials/00_demo.ipynb
          - tutorials/01_your_own_data.ipynb
          - tutorials/05_many_stores.ipynb
          - tutorials/08_many_machines.ipynb
          - tutorials/02_steering.ipynb
          - tutorials/03_when_things_mattered.ipynb
          - tutorials/04_language_model.ipynb
          - tutorials/07_from_prophet.ipynb
          - tutorials/06_extending.ipynb
      - section: Reference
        contents:
          - reference/results.ipynb
          - reference/speed.ipynb
          - reference/proposers.ipynb
          - { section: API, href: reference/api.ipynb, contents: reference/classes/*.ipynb }
          - reference/distributed.ipynb
          - reference/limits.ipynb
          - reference/formats.ipynb
          - reference/departures.ipynb
      - section: The papers
        href: papers/index.ipynb
        contents:
          - { section: ConceptTS, contents: papers/conceptts/*.ipynb }
          - { section: CrossScaleNet, contents: papers/crossscalenet/*.ipynb }
      - section: Source
        href: reference/components.ipynb
        contents:
          - { section: Shared modules, contents: api/*.ipynb }
          - { section: Input files, contents: api/io/*.ipynb }
          - { section: Data, contents: api/data/*.ipynb }
          - { section: Concepts, contents: api/concepts/*.ipynb }
          - { section: Proposers, contents: api/proposers/*.ipynb }
          - section: Models
            contents:
              - { section: Structural, contents: api/models/structural/*.ipynb }
              - api/models/01_concept_decoder.ipynb
              - { section: Saliency, contents: api/models/saliency/*.ipynb }
              - { section: ConceptTS, contents: api/models/conceptts/*.ipynb }
              - { section: CrossScaleNet, contents: api/models/crossscalenet/*.ipynb }
          - { section: Explanations, contents: api/explain/*.ipynb }
          - { section: Estimators, contents: api/forecasters/*.ipynb }
          - { section: Dask, contents: api/forecasters/distributed/*.ipynb }
          - { section: The report, contents: api/report/*.ipynb }
          - { section: Baselines, contents: api/baselines/*.ipynb }
          - { section: Experiments, contents: api/experiments/*.ipynb }
