rule_files: [alerts.yml]
tests:
  - name: a 20% change rate fires; a low rate or too few audits does not
    interval: 1m
    input_series:
      - { series: 'suffice_audits_total{model_name="a", policy="agreement", mode="live", answer="changed"}', values: 0+1x60 }
      - { series: 'suffice_audits_total{model_name="a", policy="agreement", mode="live", answer="same"}', values: 0+4x60 }
      - { series: 'suffice_audits_total{model_name="a", policy="auto", mode="live", answer="changed"}', values: 0+1x60 }
      - { series: 'suffice_audits_total{model_name="a", policy="auto", mode="live", answer="same"}', values: 0+40x60 }
      - { series: 'suffice_audits_total{model_name="a", policy="deer", mode="live", answer="changed"}', values: 0+0.1x60 }
    alert_rule_test:
      - eval_time: 1h
        alertname: SufficeChangesAnswers
        exp_alerts:
          - exp_labels: { severity: warning, model_name: a, policy: agreement, mode: live }
            exp_annotations: { summary: agreement on a changed over 10% of audited answers in six hours }

  - name: a negative upper bound fires, and so do probes without stops
    interval: 1m
    input_series:
      - { series: 'suffice_net_tokens_saved{model_name="a", policy="dynasor", mode="live", bound="high"}', values: -500x60 }
      - { series: 'suffice_tokens_total{model_name="a", policy="dynasor", mode="live", kind="probe"}', values: 0+10x60 }
      - { series: 'suffice_net_tokens_saved{model_name="a", policy="no_longer_used", mode="live", bound="high"}', values: -500x60 }
      - { series: 'suffice_tokens_total{model_name="a", policy="deer", mode="live", kind="probe"}', values: 0+1000x60 }
      - { series: 'suffice_net_tokens_saved{model_name="a", policy="auto", mode="live", bound="high"}', values: 500x60 }
      - { series: 'suffice_tokens_total{model_name="a", policy="auto", mode="live", kind="probe"}', values: 0+1000x60 }
      - { series: 'suffice_stop_position_tokens_count{model_name="a", policy="auto", mode="live"}', values: 0+10x60 }
    alert_rule_test:
      - eval_time: 1h
        alertname: SufficeCostsMoreThanItSaves
        exp_alerts:
          - exp_labels: { severity: warning, model_name: a, policy: dynasor }
            exp_annotations: { summary: dynasor on a spends more tokens on probes than its stops save }
          - exp_labels: { severity: warning, model_name: a, policy: deer }
            exp_annotations: { summary: deer on a spends more tokens on probes than its stops save }

  - name: each configuration of a policy is evaluated separately
    interval: 1m
    input_series:
      - { series: 'suffice_audits_total{model_name="a", policy="doubt", mode="live", answer="same"}', values: 0+100x60 }
      - { series: 'suffice_net_tokens_saved{model_name="a", policy="doubt", mode="live", bound="high"}', values: 9000x60 }
      - { series: 'suffice_audits_total{model_name="a", policy="doubt", settings="threshold=0.5", mode="live", answer="changed"}', values: 0+1x60 }
      - { series: 'suffice_audits_total{model_name="a", policy="doubt", settings="threshold=0.5", mode="live", answer="same"}', values: 0+4x60 }
      - { series: 'suffice_net_tokens_saved{model_name="a", policy="doubt", settings="threshold=1.0", mode="live", bound="high"}', values: -500x60 }
      - { series: 'suffice_tokens_total{model_name="a", policy="doubt", settings="threshold=1.0", mode="live", kind="probe"}', values: 0+10x60 }
    alert_rule_test:
      - eval_time: 1h
        alertname: SufficeChangesAnswers
        exp_alerts:
          - exp_labels: { severity: warning, model_name: a, policy: doubt, settings: threshold=0.5, mode: live }
            exp_annotations: { summary: doubt (threshold=0.5) on a changed over 10% of audited answers in six hours }
      - eval_time: 1h
        alertname: SufficeCostsMoreThanItSaves
        exp_alerts:
          - exp_labels: { severity: warning, model_name: a, policy: doubt, settings: threshold=1.0 }
            exp_annotations: { summary: doubt (threshold=1.0) on a spends more tokens on probes than its stops save }

  - name: replicas are pooled, and models are not
    interval: 1m
    input_series:
      # Neither replica of model a has 30 audits.
      - { series: 'suffice_audits_total{model_name="a", instance="0", policy="auto", mode="live", answer="changed"}', values: 0+0.1x60 }
      - { series: 'suffice_audits_total{model_name="a", instance="0", policy="auto", mode="live", answer="same"}', values: 0+0.3x60 }
      - { series: 'suffice_audits_total{model_name="a", instance="1", policy="auto", mode="live", answer="changed"}', values: 0+0.1x60 }
      - { series: 'suffice_audits_total{model_name="a", instance="1", policy="auto", mode="live", answer="same"}', values: 0+0.3x60 }
      # The replicas of model b have change rates of 50% and 0%, and 3% together.
      - { series: 'suffice_audits_total{model_name="b", instance="2", policy="auto", mode="live", answer="changed"}', values: 0+1x60 }
      - { series: 'suffice_audits_total{model_name="b", instance="2", policy="auto", mode="live", answer="same"}', values: 0+1x60 }
      - { series: 'suffice_audits_total{model_name="b", instance="3", policy="auto", mode="live", answer="same"}', values: 0+30x60 }
    alert_rule_test:
      - eval_time: 1h
        alertname: SufficeChangesAnswers
        exp_alerts:
          - exp_labels: { severity: warning, model_name: a, policy: auto, mode: live }
            exp_annotations: { summary: auto on a changed over 10% of audited answers in six hours }

  - name: recent net savings override the stored ones
    interval: 1m
    input_series:
      - { series: 'suffice_net_tokens_saved{model_name="a", instance="0", policy="auto", mode="live", bound="high"}', values: 500x60 }
      - { series: 'suffice_requests_total{model_name="a", instance="0", policy="auto", mode="live", outcome="stopped"}', values: 0+1x60 }
      - { series: 'suffice_audits_total{model_name="a", instance="0", policy="auto", mode="live", answer="same"}', values: 0+1x60 }
      - { series: 'suffice_audit_response_tokens_total{model_name="a", instance="0", policy="auto", mode="live", ending="full"}', values: 0+30x60 }
      - { series: 'suffice_audit_response_tokens_total{model_name="a", instance="0", policy="auto", mode="live", ending="early"}', values: 0+20x60 }
      - { series: 'suffice_audit_squared_savings_total{model_name="a", instance="0", policy="auto", mode="live"}', values: 0+100x60 }
      - { series: 'suffice_tokens_total{model_name="a", instance="0", policy="auto", mode="live", kind="probe"}', values: 0+50x60 }
      - { series: 'suffice_net_tokens_saved{model_name="b", instance="0", policy="auto", mode="live", bound="high"}', values: -500x60 }
      - { series: 'suffice_requests_total{model_name="b", instance="0", policy="auto", mode="live", outcome="stopped"}', values: 0+10x60 }
      - { series: 'suffice_audits_total{model_name="b", instance="0", policy="auto", mode="live", answer="same"}', values: 0+1x60 }
      - { series: 'suffice_audit_response_tokens_total{model_name="b", instance="0", policy="auto", mode="live", ending="full"}', values: 0+30x60 }
      - { series: 'suffice_audit_response_tokens_total{model_name="b", instance="0", policy="auto", mode="live", ending="early"}', values: 0+20x60 }
      - { series: 'suffice_audit_squared_savings_total{model_name="b", instance="0", policy="auto", mode="live"}', values: 0+100x60 }
      - { series: 'suffice_tokens_total{model_name="b", instance="0", policy="auto", mode="live", kind="probe"}', values: 0+50x60 }
    alert_rule_test:
      - eval_time: 1h
        alertname: SufficeCostsMoreThanItSaves
        exp_alerts:
          - exp_labels: { severity: warning, model_name: a, policy: auto }
            exp_annotations: { summary: auto on a spends more tokens on probes than its stops save }
